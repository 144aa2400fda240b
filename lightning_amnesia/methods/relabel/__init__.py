"""The paper's other method: training on with random wrong labels for the samples."""
