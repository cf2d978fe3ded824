"""The loader, or only its order, inside other libraries."""
