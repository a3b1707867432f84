"""What π0, π0.5 and SmolVLA share.

SigLIP's tokens and the text form a prefix in which every token sees every other. An expert then moves noise towards
actions, and each of its layers attends to the keys and values of one of the prefix's.
"""
