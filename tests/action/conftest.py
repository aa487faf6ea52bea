from support.act import act, private_network  # noqa: F401
