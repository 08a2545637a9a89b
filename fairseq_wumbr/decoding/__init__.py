"""The tuned Transformer decoder, beam search and sampling: tensors in, tensors out."""
