"""From a head's scores to tags: calibration, thresholds, novelty and the tags' metrics."""
