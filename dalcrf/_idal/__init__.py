"""The paper's solver: IDAL, ScalarIDAL and slots, with their start and their derivative."""
