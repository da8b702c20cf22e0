"""What can be passed along an order of the nodes?"""
