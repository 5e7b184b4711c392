"""Multiplying by a quantized weight without decoding it to memory."""
