"""Tokenizer, chat template and the parsing of generated text."""
