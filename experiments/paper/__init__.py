"""The claims of Hu and Obozinski (2018), checked."""
