"""The layers of a running model, with their weights and inputs. All of it stands on ``nn/interception.py``."""
