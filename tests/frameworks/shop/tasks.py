import os

import django
from celery import Celery

django.setup()

from shop.agent import agent, report  # noqa: E402

folder = os.environ["SHOP"]
app = Celery(broker="filesystem://", backend=f"file://{folder}/results")
app.conf.broker_transport_options = {
    **dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), f"{folder}/queue"),
    "polling_interval": 0.05,
}


@app.task(name="ask")
def ask():
    return report(agent.run_sync("What did I order?", deps="Ann"))


if os.environ.get("WARM_UP"):  # The worker then forks with a loop, threads and a store that it has used.
    agent.run_sync("Hello", deps="Ann", tools=[])
