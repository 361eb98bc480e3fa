"""Costs in words."""


def dollars(amount: float) -> str:
    return "under $0.01" if amount < 0.005 else f"${amount:,.2f}"


def usage(node_hours: float, hourly_price: float | None) -> str:
    text = f"{node_hours:,.2f} node-hours" if node_hours >= 0.1 else f"{node_hours:.4f} node-hours"
    if hourly_price is None:
        return text
    cost = dollars(node_hours * hourly_price)
    return f"{text}, {cost} on demand (instances also bill while they start and idle)"
