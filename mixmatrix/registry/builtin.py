"""The list of built-in names. A value has the form of an entry point, and is imported on first use."""

MIXERS = {
    "attention": "mixmatrix.mixers.attention:Attention",
    "identity": "mixmatrix.mixers.identity:Identity",
    "pom": "mixmatrix.mixers.pom:PoM",
    "padre": "mixmatrix.mixers.padre:PADRe",
    "plga": "mixmatrix.mixers.plga:PLGA",
}
TASKS = {
    "imagenet": "mixmatrix.tasks.imagenet.task",
    "text": "mixmatrix.tasks.text.task",
}

# The matrix that runs when none is named.
MAIN_MIXERS = ("attention", "identity", "pom", "padre", "plga")
CORE_TASKS = ("imagenet", "text")
