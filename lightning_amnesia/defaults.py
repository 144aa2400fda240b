"""Every tuned number behind a default request. They are the same for all models, optimisers and modes.

docs/method.md says how they work together, and what was measured.
"""

# The repair.
REPAIR = 0.1  # of the training steps: the price that we promise
SHORTEST_REPAIR = 30  # steps; a fresh optimiser's momentum alone takes ten to build up
WARM_UP = 10  # steps; a fresh Adam's first steps are as large as its rate allows, in every direction
DECAY = 0.65  # the last fraction of the repair, in which the rate falls to zero and the noise of training settles
RATE_WINDOW = 2 / 3  # the repair's rate is the mean over this last part of training; the peak undoes a tuned schedule
SPREAD = 0.15  # of the repair, for the pull and the subtraction; applied at once, they wreck the model

# The pull towards the anchor.
ANCHOR = 0.1  # of the training steps: by then a model has its features, and has memorised little
DEEPEST_PULL = 0.6  # of the way; the repair cannot make good more
PULL_COST = 0.1  # of the validation loss; the repair wins about that much back
SCRUB = 0.5  # of the strength, for old models: no repair heals them, and all of it would mark the samples as deleted

# The subtraction.
STRENGTH = 0.9  # at most; later training has already undone part of every update
CAP = 0.45  # of a layer's largest singular value; gradients pile up in directions where other samples cancelled them
BRAKE = 0.25  # of the way from the repair's first loss to the anchor's; beyond it the repair is not keeping up

# The check.
RECOVERED = 0.02  # of the validation loss; on the benchmark's classifiers, about a point of accuracy
EXTENSION = 1.5  # times the repair, if it has not recovered: a quarter of the training in all
