from asgiref.sync import async_to_sync
from django.http import JsonResponse
from django.urls import path

from shop.agent import agent, report
from shop.models import Customer


def sync_view(request):
    result = agent.run_sync("What did I order?", deps=Customer.objects.get().name)
    Customer.objects.get()  # The view's own thread can still query.
    return JsonResponse(report(result))


def bridged_view(request):
    """Under ASGI, the async ORM needs the thread of a sync view, which `run_sync` would be holding."""
    return JsonResponse(report(async_to_sync(agent.run)("What did I order?", deps="Ann")))


async def async_view(request):
    return JsonResponse(report(await agent.run("What did I order?", deps="Ann")))


urlpatterns = [path("sync", sync_view), path("bridged", bridged_view), path("async", async_view)]
