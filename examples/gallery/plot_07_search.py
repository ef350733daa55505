"""
Grid search over augmentation parameters
========================================

Augmentation transforms are pipeline steps, so ``GridSearchCV`` can tune their
parameters.
"""

import matplotlib.pyplot as plt
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sksegment import SegNetSegmenter
from sksegment.datasets import make_shapes
from sksegment.metrics import jaccard_scorer
from sksegment.transforms import RandomAffine

X, Y = make_shapes(32, 32, random_state=0)
segnet = SegNetSegmenter(
    encoder="basic", depth=2, max_epochs=25, random_state=0
)
grid = {"randomaffine__rotation": [0, 30, 180]}
search = GridSearchCV(
    make_pipeline(RandomAffine(), segnet), grid, scoring=jaccard_scorer, cv=2
)
search.fit(X, Y)
print(search.best_params_)

# %%
# The shapes have random orientations, so rotated images come from the same
# distribution as the test images.
plt.plot(
    grid["randomaffine__rotation"], search.cv_results_["mean_test_score"], "o-"
)
plt.gca().set(xlabel="Maximum rotation (degrees)", ylabel="Mean IoU")
