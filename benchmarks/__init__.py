"""Speed and memory, beside peers in the same run. Not shipped. Run from the checkout: python -m benchmarks.NAME"""
