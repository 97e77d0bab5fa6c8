"""Running the kernels. Importing this needs Triton.

passes      run a pass on tensors, with the interface that the torch path also has
prepared    one pass for one kind of call: planned once, and then only allocated and launched
compiler    compile one kernel, and ask Triton about a device
parking     the parked schedule's kernel, and doing without it
widening    a repair for a fault of two versions of Triton
tuned       the planner's constants, if the user has measured others
"""

from normlib.runtime.passes import planned_by, preview, run

__all__ = ["planned_by", "preview", "run"]
