"""An interactive lecture on boosting. `launch` serves it; `widgets` puts its views in Jupyter."""
