"""The code that runs on the GPU. Importing any module of this package needs Triton.

forward, backward, double_backward    what each pass sums, combines and applies
tangent                               the forward, which finds the output's tangent on the way
masked                                the forward when a mask decides how many elements a set has
schedules                             the kernels, which run those three steps in some order
parked                                one more such kernel, in Gluon
dialect, gluon                        the few operations that Triton and Gluon spell differently
tiles, channels, activations          indexing, loads and stores
arguments                             what every kernel is given
algebra                               normlib.formulas, compiled
"""
