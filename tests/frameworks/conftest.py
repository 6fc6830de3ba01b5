import os

# MaxText then imports no client of Google Cloud, and the hub's clients ask for nothing.
os.environ.update(DECOUPLE_GCLOUD="TRUE", HF_HUB_OFFLINE="1")
