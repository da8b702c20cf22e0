"""What is its derivative?"""
