workspace(name = "dtensor")

load("//third_party:repositories.bzl", "dtensor_repositories")

dtensor_repositories()
