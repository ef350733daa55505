"""
Cross-validation with segmentation scorers
==========================================

Segmenters are compatible with scikit-learn's model selection functions. The
scorers interpret the masks with the label schema of the fitted model.
"""

import pandas as pd
from sklearn.model_selection import cross_validate
from sksegment import UNetSegmenter
from sksegment.datasets import make_shapes
from sksegment.metrics import bf_scorer, dice_scorer, jaccard_scorer

X, Y = make_shapes(60, random_state=0)
model = UNetSegmenter(max_epochs=12, random_state=0)
scoring = {"iou": jaccard_scorer, "dice": dice_scorer, "bf": bf_scorer}
results = pd.DataFrame(cross_validate(model, X, Y, cv=3, scoring=scoring))

# %%
# The table has one row per fold and one column per scorer.
scores = results.filter(like="test")
print(scores.round(3))
scores.plot.bar(xlabel="Fold", rot=0, ylim=(0, 1))
