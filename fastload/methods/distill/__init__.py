"""Distillation: a student of any architecture learns to give the features of a frozen teacher."""
