"""The prediction methods and parameters that estimators and runtime models share."""
