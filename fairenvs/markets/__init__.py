"""The built-in markets. Each subpackage is a plug-in, and is imported only when it is used."""

from pathlib import Path

import gymnasium

from fairenvs.envs.registry import register_environment, register_market_reference, register_suite_directory

BENCHMARK_V1_TASKS = (
    *("featuring-floor", "ads-parity", "ads-opportunity", "bidding-budget", "bidding-parity", "bidding-blind"),
    *("retention-opposed", "retention-yahoo", "slates-users", "slates-providers"),
)


def register_built_in_markets() -> None:
    """Register the built-in markets and their Gymnasium ids."""
    register_market_reference("featuring", f"{__name__}.featuring.spec:SPEC", is_default=True)
    register_environment(
        "YahooFeaturing-v0",
        f"{__name__}.featuring.env:FeaturingEnv",
        f"{__name__}.featuring.env:create_featuring_vector_env",
        "Feature one news article to each visitor.",
    )
    register_market_reference("ads", f"{__name__}.ads.spec:SPEC", is_default=True)
    register_environment(
        "PowerLawAdAuction-v0",
        f"{__name__}.ads.env:AdEnv",
        f"{__name__}.ads.env:create_ad_vector_env",
        "Show a high-stakes ad to each user, or not.",
    )
    register_market_reference("bidding", f"{__name__}.auction.spec:BIDDING_SPEC")
    register_environment(
        "AuctionBidding-v0",
        f"{__name__}.auction.env:BiddingEnv",
        f"{__name__}.auction.env:create_bidding_vector_env",
        "Bid for a campaign with a budget, against rivals.",
    )
    register_market_reference("delivery", f"{__name__}.auction.spec:DELIVERY_SPEC")
    register_environment(
        "AuctionDelivery-v0",
        f"{__name__}.auction.env:DeliveryEnv",
        f"{__name__}.auction.env:create_delivery_vector_env",
        "Adjust that campaign's bids, as the platform.",
    )
    register_market_reference("retention", f"{__name__}.retention.spec:SPEC")
    register_environment(
        "UserRetention-v0",
        f"{__name__}.retention.env:RetentionEnv",
        f"{__name__}.retention.env:create_retention_vector_env",
        "Feature items to a population whose members leave when they are served badly.",
    )
    register_market_reference("contextual", f"{__name__}.contextual.spec:SPEC")
    register_environment(
        "ContextualFeaturing-v0",
        f"{__name__}.contextual.env:ContextualEnv",
        f"{__name__}.contextual.env:create_contextual_vector_env",
        "Show an item or a slate to each visitor, given the visitor's features.",
    )
    register_market_reference("gymnasium", "fairenvs.envs.external_env:SPEC")
    register_suite_directory(Path(__file__).with_name("suites"))
    for task in BENCHMARK_V1_TASKS:
        env_id = f"fairenvs/{task}-v1"
        register_environment(
            env_id,
            f"{__name__}.benchmark_tasks:create_task_env",
            f"{__name__}.benchmark_tasks:create_task_vector_env",
            f"The task {task} of benchmark-v1.",
        )
        gymnasium.spec(env_id).kwargs = {"suite": "benchmark-v1", "task": task}
