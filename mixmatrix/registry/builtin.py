"""The names of the built-in mixers and tasks. Each maps to an entry point, which is imported on first use."""

MIXERS = {
    "attention": "mixmatrix.mixers.attention:Attention",
    "identity": "mixmatrix.mixers.identity:Identity",
    "local": "mixmatrix.mixers.local:Local",
    "pom": "mixmatrix.mixers.pom:PoM",
    "padre": "mixmatrix.mixers.padre:PADRe",
    "plga": "mixmatrix.mixers.plga:PLGA",
    "pom2024": "mixmatrix.mixers.pom2024:PoM2024",
    "pom_hybrid": "mixmatrix.mixers.pom_hybrid:PoMHybrid",
    "window": "mixmatrix.mixers.window:Window",
    "bigbird": "mixmatrix.mixers.bigbird:BigBird",
    "performer": "mixmatrix.mixers.performer:Performer",
    "rwkv": "mixmatrix.mixers.rwkv:RWKV",
    "hydra": "mixmatrix.mixers.hydra:Hydra",
    "efficient": "mixmatrix.mixers.efficient:Efficient",
    "angular": "mixmatrix.mixers.angular:Angular",
    "enhanced": "mixmatrix.mixers.enhanced:Enhanced",
    "knn": "mixmatrix.mixers.knn:KNN",
    "focused": "mixmatrix.mixers.focused:Focused",
    "sima": "mixmatrix.mixers.sima:SimA",
    "conv2former": "mixmatrix.mixers.conv2former:Conv2Former",
    "hyena": "mixmatrix.mixers.hyena:Hyena",
    "mamba": "mixmatrix.mixers.mamba:Mamba",
    "vim": "mixmatrix.mixers.vim:VisionMamba",
    "diffussm": "mixmatrix.mixers.diffussm:DiffuSSM",
    "gated_deltanet": "mixmatrix.mixers.gated_deltanet:GatedDeltaNet",
    "gated_attention": "mixmatrix.mixers.gated_attention:GatedAttention",
    "mamba2": "mixmatrix.mixers.mamba2:Mamba2",
    "gla": "mixmatrix.mixers.gla:GLA",
    "kda": "mixmatrix.mixers.kda:KDA",
    "deltaproduct": "mixmatrix.mixers.deltaproduct:DeltaProduct",
    "mlstm": "mixmatrix.mixers.mlstm:MLSTM",
}
TASKS = {
    "imagenet": "mixmatrix.tasks.imagenet.task",
    "coco": "mixmatrix.tasks.coco.task",
    "nuscenes": "mixmatrix.tasks.nuscenes.task",
    "text": "mixmatrix.tasks.text.task",
    "handwriting": "mixmatrix.tasks.handwriting.task",
    "earth": "mixmatrix.tasks.earth.task",
    "points": "mixmatrix.tasks.points.task",
    "recall": "mixmatrix.tasks.recall.task",
    "imagegen": "mixmatrix.tasks.imagegen.task",
    "videogen": "mixmatrix.tasks.videogen.task",
}
# The optional libraries without which a task cannot run any preset.
LIBRARIES_OF_TASK = {"imagegen": ("diffusers",), "videogen": ("av", "diffusers")}

# The mixers and the tasks that run when none are named.
MAIN_MIXERS = ("attention", "identity", "local", "pom", "padre", "plga")
CORE_TASKS = ("imagenet", "coco", "nuscenes", "text", "handwriting", "earth")

BASELINE = "attention"
CONTROL = "identity"  # mixes nothing
LOCAL_CONTROL = "local"  # mixes neighbours only

# Plugins cannot take the names of these mixers, nor those of the core tasks.
RESERVED_MIXERS = ("attention", "identity", "pom", "padre", "plga")
# Where a plugin has taken one of these names, the built-in goes by its second name.
SECOND_NAMES = {LOCAL_CONTROL: "local_control"}
