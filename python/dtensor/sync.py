"""Live weight sync, from a running trainer to running inference servers. It needs PyTorch."""

from dtensor.torch._sync import Publisher, Subscriber, SubscriberStats

__all__ = ["Publisher", "Subscriber", "SubscriberStats"]
