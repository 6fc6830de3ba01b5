"""The test bed's fast path: the trainer's data and sync, around inner steps that are written in C.

On a CPU, XLA reaches a tenth of the peak with a model this small. A test holds the two together.
"""
