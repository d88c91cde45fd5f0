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
    "coco": "mixmatrix.tasks.coco.task",
    "nuscenes": "mixmatrix.tasks.nuscenes.task",
    "text": "mixmatrix.tasks.text.task",
    "handwriting": "mixmatrix.tasks.handwriting.task",
    "earth": "mixmatrix.tasks.earth.task",
}

# The matrix that runs when none is named.
MAIN_MIXERS = ("attention", "identity", "pom", "padre", "plga")
CORE_TASKS = ("imagenet", "coco", "nuscenes", "text", "handwriting", "earth")
