# For .gitlab-ci.yml. The repository holds trtbuild.toml, the model, its range file,
# traffic.csv with recent shapes, and requirements.txt, which pins trtbuild and tensorrt-rtx.
stages: [check, build]

default:
  image: python:3.12
  before_script:
    - pip install -r requirements.txt

covers:
  stage: check
  script:
    - trtbuild ranges covers shape_range_info.pbtxt traffic.csv --junit covers.xml
  artifacts:
    when: always
    reports:
      junit: covers.xml

engines:
  stage: build
  cache:
    key: trtbuild
    paths: [.trtbuild-cache]
  script:
    - trtbuild sync --jobs 2 --junit engines.xml
    - trtbuild cache prune --max-size 5GiB
  artifacts:
    when: always
    paths: [build]
    reports:
      junit: engines.xml
