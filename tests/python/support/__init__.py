"""What the tests share: the oracle, the accuracy rule, and ways to make and store inputs.

A *call* is a dict of the keyword arguments of `rapt.attention` or, if it has offsets, of
`rapt.attention_packed`. Its arrays are PyTorch tensors.
"""
