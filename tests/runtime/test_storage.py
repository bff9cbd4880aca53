from concurrent.futures import ThreadPoolExecutor

from pico_ray.runtime.storage import Storage


def test_several_writers_of_one_file_do_not_get_in_each_other_s_way(tmp_path):
    storage = Storage(str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: storage.write("probe", b"x" * 1000), range(200)))
    assert storage.names() == ["probe"] and storage.read("probe") == b"x" * 1000
