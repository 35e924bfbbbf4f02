from django.db import models


class Customer(models.Model):
    name = models.TextField()


class Order(models.Model):
    customer = models.ForeignKey(Customer, models.CASCADE)
    total = models.IntegerField()

    def __str__(self):
        return f"{self.total} from {self.customer.name}"  # a second query
