from fl_crypt.jobs.compose import compose_config
from strategies.server.sampling import ClientSampler


def sample_rounds(round_count, *overrides):
    sampler = ClientSampler(compose_config(overrides))
    return [sampler.sample_clients("vit", number) for number in range(1, round_count + 1)]


def test_sample_clients_depends_only_on_seed_and_round():
    overrides = ["federation.clients=15", "federation.fraction=0.2"]

    first, second = sample_rounds(2, *overrides, "seed=0")

    assert len(set(first)) == len(set(second)) == 3
    assert first != second
    assert sample_rounds(2, *overrides, "seed=0") == [first, second]
    assert sample_rounds(2, *overrides, "seed=1") != [first, second]


def test_sample_clients_selects_all_only_in_first_personal_round():
    overrides = ["federation.clients=6", "federation.fraction=0.3", "federation.rounds=3"]

    rounds = sample_rounds(3, *overrides, "strategy=finetuned", "strategy.local_rounds=2")

    assert [len(client_ids) for client_ids in rounds] == [2, 6, 2]
