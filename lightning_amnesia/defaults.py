"""Every tuned number behind a default request. They are the same for all models, optimisers and modes.

docs/method.md says how they work together, and docs/benchmarks.md what was measured.
"""

# The price that we promise: a quarter of the training steps at most. These three are not tuned.
REPAIR = 0.1  # of the training steps
EXTENSION = 1  # times the repair, if the model has not recovered
REFERENCE = 0.05  # of the training steps, for the gauge's reference

# What the checks promise. These four are not tuned either.
SURE = 2  # standard errors, beyond which a figure is not chance
MOST_LEFT = 1 / 3  # of the samples; with the gauge's error, a result that passes has under half left
MOST_POINTS = 3  # of accuracy or explained variance, that the retained or the validation samples may lose
LARGE_REQUEST = 0.05  # of the data; a larger one may take a whole part of the distribution with it

# The repair.
SHORTEST_REPAIR = 30  # steps; a third of that is warm-up, since a fresh Adam's first steps are large in every direction
DECAY = 0.65  # the last fraction of the repair, in which the rate falls to zero and the noise of training settles
RATE_WINDOW = 2 / 3  # the repair's rate is the mean over this last part of training; the peak undoes a tuned schedule
SPREAD = 0.15  # of the repair, for the pull and the subtraction; applied at once, they wreck the model
HARMLESS = 0.02  # a rise of the validation loss, or of the retained loss on its way to the anchor's, that costs nothing

# The pull towards the anchor.
ANCHOR = 0.1  # of the training steps: by then a model has its features, and has memorised little
DEEPEST_PULL = 0.3  # of the way; the repair cannot give the retained samples back more
LOSS_COST = 0.12  # of a loss: what a pull may cost in validation, and a request where only the loss can be checked
SCRUB = 0.5  # of the strength, for old models: no repair heals them, and all of it would mark the samples as deleted

# The subtraction.
STRENGTH = 0.7  # to start with; later training has already undone part of every update
CAP = 0.25  # of a layer's largest singular value; gradients pile up in directions where other samples cancelled them
FLOOR = 0.01  # of a recomputed gradient's square, added to Adam's second moment, which is stale where it is tiny
DAMPING = 0.8  # the power of a scrubbed snapshot's gradient growth; a batch's grows faster than one sample's
AIM = 0.12  # how far below zero the gauge is steered, since the rest of the repair brings a little back
STEERING = 0.6  # of the correction that the gauge asks for; its readings in mid-repair are noisy

# A model that was adopted.
WAYS = 0.3, 0.5, 0.7, 0.85  # from the start to the weights: where gradients are taken, if there are no checkpoints
ESTIMATED = 2.5  # times what would bring the gauge to zero at once, since a long repair brings some back
LONG_REPAIR = 100  # steps; the shortest brings nothing back, and others lie in between
