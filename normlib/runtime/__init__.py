"""Running the kernels. Importing this needs Triton.

passes      the three passes on tensors: the interface that the torch path also has
prepared    one pass for one kind of call: planned once, and then only allocated and launched
compiler    compiling one kernel, and what Triton says of a device
widening    a repair for a fault of two versions of Triton
tuned       the planner's constants, if the user has measured others
"""

from normlib.runtime.passes import backward, double_backward, forward, planned_by, preview

__all__ = ["backward", "double_backward", "forward", "planned_by", "preview"]
