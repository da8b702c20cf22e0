"""How do scikit-learn's users get their objects in?"""
