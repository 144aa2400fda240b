"""The default method: subtract the samples' updates in a way that spares other samples, then correct what is left.

docs/method.md explains it. These words recur:

- A *margin* says how well the model predicts one target. It is higher for samples that the model was trained on.
- The *spared* update is the samples' update without the directions that retained samples depend on.
- *Probes* are samples that the model never saw. Their margins show what the forgotten samples' should become.
- *Stand-ins* are retained samples whose own updates are subtracted for a moment, as a test.
- *Old models* are the store's snapshots. To *scrub* one is to subtract the samples' updates from it too.
- A sample's *hardness* is its margin under old models that have learnt little or nothing of it.
"""
