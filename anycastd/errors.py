class Refusal(Exception):
    """We cannot do what was asked. The message tells the operator why, and what to do."""


class Unsupported(Refusal):
    """This host lacks something that a datapath needs. Another datapath may not need it."""
