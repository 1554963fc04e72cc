from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from infiniops_jax.engine.pool import PagePool


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(1, 12), st.randoms(use_true_random=True))
def test_pages_are_never_lost_or_given_twice_and_a_digest_finds_only_its_content(limit, random):
    pool, holdings, content, most_held = PagePool(1, limit), [], {}, 0
    for _ in range(60):
        held = Counter(page for pages in holdings for page in pages)
        assert pool.available == limit - len(held)
        action = random.choice(["take", "share", "release", "withdraw"])
        if action == "take":
            count = random.randint(0, pool.available)
            pages = pool.take(count)
            assert len(set(pages) - set(held)) == count
            assert all(0 <= page < pool.size <= limit for page in pages)
            for page in pages:
                content[page] = random.randbytes(1)[0] % 6
                if random.random() < 0.7:
                    pool.publish(page, content[page])
            holdings.append(pages)
            most_held = max(most_held, len(held) + count)
        elif action == "share":
            digests = random.sample(range(6), 3)
            pages = pool.find(digests)
            assert [content[page] for page in pages] == digests[: len(pages)]
            assert pool.count_held(pages) == len(set(pages) & set(held))
            pool.hold(pages)
            holdings.append(pages)
        elif holdings:
            pages = holdings.pop(random.randrange(len(holdings)))
            if action == "withdraw":
                pool.withdraw(pages)
                assert not {page for digest in range(6) for page in pool.find([digest])} & set(pages)
            pool.release(pages)
        assert pool.size <= max(1, 2 * most_held)
    for pages in holdings:
        pool.release(pages)
    assert sorted(pool.take(limit)) == list(range(limit))


def test_blank_pages_go_first_and_then_the_end_of_the_sequence_released_longest_ago():
    pool = PagePool(5, 100)
    old, new = pool.take(2), pool.take(2)
    for page, digest in zip(old + new, "abcd", strict=True):
        pool.publish(page, digest)
    pool.release(old)
    pool.release(new)
    pool.take(1)
    assert pool.find("abcd") == old + new
    pool.take(1)
    assert (pool.find("ab"), pool.find("cd"), pool.size) == (old[:1], new, 5)
