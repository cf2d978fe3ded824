"""The loader. It orders the samples, plans their crops, and then reads, decodes and renders them."""
