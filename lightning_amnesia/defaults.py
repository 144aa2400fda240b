"""Every tuned number behind a default request. They are the same for all models, optimisers and modes.

docs/method.md says how they work together, and docs/benchmarks.md what was measured.
"""

# The price that we promise. These three are not tuned.
REPAIR = 0.1  # of the training steps
EXTENSION = 1  # times the repair, if the model has not recovered
REFERENCE = 0.05  # of the training steps, for the gauge's reference: a quarter of them in all

# The repair.
SHORTEST_REPAIR = 30  # steps; a third of that is warm-up, since a fresh Adam's first steps are large in every direction
DECAY = 0.65  # the last fraction of the repair, in which the rate falls to zero and the noise of training settles
RATE_WINDOW = 2 / 3  # the repair's rate is the mean over this last part of training; the peak undoes a tuned schedule
SPREAD = 0.15  # of the repair, for the pull and the subtraction; applied at once, they wreck the model

# The pull towards the anchor.
ANCHOR = 0.1  # of the training steps: by then a model has its features, and has memorised little
DEEPEST_PULL = 0.6  # of the way; the repair cannot make good more
LOSS_COST = 0.12  # of the validation loss, and of the retained loss's way to the anchor's; the repair wins that back
SCRUB = 0.5  # of the strength, for old models: no repair heals them, and all of it would mark the samples as deleted

# The subtraction.
STRENGTH = 0.7  # at most; later training has already undone part of every update
CAP = 0.35  # of a layer's largest singular value; gradients pile up in directions where other samples cancelled them
STEERING = 0.6
NEAR_ZERO = 0.1
FLOOR = 0.01  # of a recomputed gradient's square, added to Adam's second moment, which is stale where it is tiny
DAMPING = 0.8  # the power of a scrubbed snapshot's gradient growth; a batch's grows faster than one sample's

# The check.
RECOVERED = 0.02  # of the validation loss; on the benchmark's classifiers, about a point of accuracy
REFERENCE_RATE = 2
MOST_LEFT = 0.35
MOST_POINTS = 2.5
LARGE_REQUEST = 0.05
