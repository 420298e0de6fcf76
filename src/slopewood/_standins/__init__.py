"""What the stand-ins for LightGBM and XGBoost share. Those libraries are called peers here."""
