"""Every tuned number behind a default request. They are the same for all models, optimisers and modes.

docs/method.md says how they work together, and docs/benchmarks.md what was measured.
"""

# What the checks promise. These are not tuned.
SURE = 2  # standard errors, beyond which a figure is not chance
MOST_LEFT = 1 / 3  # of the samples' advantage over unseen ones
FEWEST_TARGETS = 20  # in the validation data, for `forgetting`
MOST_POINTS = 3  # of accuracy, AUC or explained variance, that the retained or the validation samples may lose
LARGE_REQUEST = 0.05  # of the data; a larger one may take a whole part of the distribution with it
LOSS_COST = 0.12  # of the way to the early model's loss: what a request may cost where only a loss can be checked

# How far "comparable" unseen samples are off, however many there are: the spread of true retrainings' advantages in the
# benchmark, in standard deviations. Every interval of the check `forgetting` includes it.
MATCHING_ERROR = 0.35

# The budget, in batches. It does not grow with the training.
CURVATURE_BATCHES = 24  # retained ones, whose gradients show the directions to spare
STATISTICS_BATCHES = 16  # retained ones, for BatchNorm; its usual momentum averages about as many
SNAPSHOTS = 10  # that a store keeps, and at each of which the samples' gradients are recomputed
CORRECTIONS = 28  # steps, for up to one batch of samples
CORRECTIONS_PER_BATCH = 8  # and for each further batch
CHECK_BATCHES = 20  # of retained samples, and as many of validation samples
SHORT_RUN = 500  # steps; a shorter run's budget shrinks with it, so that a request costs about half a retraining
SMALLEST_BUDGET = 0.25  # of the full one

# The subtraction.
RANK = 128  # directions to spare on each side of a weight matrix
DAMPING = 0.3  # of the mean curvature; a direction with this much is halved
FLOOR = 0.01  # of a recomputed gradient's square, added to Adam's second moment, which is stale where it is tiny
BLIND_STRENGTH = 4.0  # to start from where no stand-ins can set it
MOST_MOVED = 1.0  # standard deviations of unseen margins, by which the subtraction may move the retained ones

# The correction.
EARLY = 0.03  # of the training steps: by then a model can tell hard samples from easy ones, and has memorised little
ADOPTED_EARLY = 0.06  # later for an adopted model, whose early model has to tell that alone
HARDNESS_FROM, HARDNESS_TO = 0.08, 0.33  # of the steps: snapshots that tell it better, once they have lost the samples
SHARED_TRAIT = 0.75  # standard deviations of the probes' hardness, by which cleaning must make the samples harder
WEIGHT = 1 / 200  # of each forgotten sample's error, where all retained samples together weigh 1
NEAR_ENOUGH = 0.2  # of the way to their goals, that the samples may have left
URGENCY = 1.25  # by which their weight grows in each step that leaves more, as in a small network that has no room
HEALING = 0.8  # of the way up to the median: the goal of a retained margin below it
MOMENTUM = 0.7
CAUTION = 0.8  # of the step length that is best on the next batch

# The repair, for methods that train and for stores that have only stored steps.
REPAIR = 0.1  # of the training steps
SHORTEST_REPAIR = 30  # steps; a third of that is warm-up, since a fresh Adam's first steps are large in every direction
DECAY = 0.65  # the last fraction of the repair, in which the rate falls to zero and the noise of training settles
RATE_WINDOW = 2 / 3  # the repair's rate is the mean over this last part of training; the peak undoes a tuned schedule
