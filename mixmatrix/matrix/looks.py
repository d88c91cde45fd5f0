"""The numbers of seeds at which `--seeds auto` looks at a comparison, and how the error rate is shared among them.

Stored runs are judged by this plan, so changing it changes their verdicts.
"""

AUTO = "auto"
LOOKS = {3: 0.15, 5: 0.35, 8: 0.35}  # seeds, and the share of the error rate that is spent there
FURTHER_LOOK = 0.15  # the share that is kept for one larger `--seeds N`, after the last look
FIRST_LOOK, LAST_LOOK = min(LOOKS), max(LOOKS)
