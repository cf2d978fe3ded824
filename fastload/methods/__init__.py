"""What is learnt. Each folder is one method, written against `training/method.py` as a user would write it."""
