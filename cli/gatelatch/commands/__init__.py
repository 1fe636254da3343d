"""One module for each command. `gatelatch.main` lists them.

Every run imports all of these modules, so they import the servers and large libraries with `lazy`.
"""
