import json

from firstfault.run.watch.stalls import Stalls


def test_a_stall_that_passed_is_news_again_only_when_it_lasts_much_longer():
    stalls = Stalls({})
    assert stalls.is_news("checkpoint", 60)
    stalls.reported.append("checkpoint")
    assert not stalls.is_news("checkpoint", 100)
    assert stalls.end()
    heir = Stalls(json.loads(json.dumps(stalls.saved())))
    assert [heir.is_news("checkpoint", waited) for waited in (60, 150, 201)] == [False, False, True]
    assert heir.is_news("elsewhere", 60)
