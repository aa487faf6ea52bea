import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stateward.wrap.matching import is_effect, may_edit, opens_shell

WRITING = r"""
git push
/usr/bin/git -C dir -c user.name=x --no-pager push --force origin HEAD:main
git --git-dir .git push
npx -y vercel --prod --token $TOKEN
vercel -t secret ./site
git subtree push --prefix docs origin pages
git -c alias.up=push up
git submodule foreach 'git push'
git submodule foreach git push
git rebase -x "git push" main
git "$verb"
git >log push
true && git 2>&1 push
gh pr comment 1 --body hi
gh -R o/r issue close 4
gh pr -R o/r merge
gh issue comment 3 --body list
gh release upload v1 a.zip
gh workflow run ci.yml
gh repo deploy-key add key.pub
gh some-extension
gh api -X DELETE repos/o/r/labels/x
gh api repos/o/r/issues --method=post
gh api -XPATCH repos/o/r
gh api repos/o/r/issues -f title=x
gh api repos/o/r/issues --input -
gh api -X "$METHOD" x
gh api graphql -f query='mutation { addStar }'
gh api graphql -F query=@q.graphql
gh api graphql -f query="$Q"
curl -d a=1 https://example.com
curl -sSd@body https://example.com
curl -sXPOST https://example.com
curl https://example.com --request PUT
curl --data-binary @f https://example.com
curl --json '{}' https://example.com
curl -F f=@x https://example.com
curl -T x https://example.com
curl -X GET -K options
wget --post-data=a https://example.com
http POST example.com
http example.com name=x
npm publish
npm --workspace a publish --dry-run false
yarn npm publish
npm run release
pnpm run -r publish:all
yarn deploy
npm --tag test publish
node -e 'require("child_process").execSync("git push")'
cargo +nightly publish
python3 -m twine upload dist/*
uv run twine upload dist/*
uvx twine@6 upload dist/*
npx --yes semantic-release
docker push a/b
docker buildx build --push .
mvn clean install deploy
./gradlew :lib:publishToSonatype
dotnet nuget push a.nupkg
GIT=git; $GIT push
"$GIT" push
$GH pr comment 1
A="-X POST"; curl $A https://example.com
a=(-s); a+=(-d x); curl "${a[@]}" https://example.com
c="git push"; eval "$c"
echo 'git push' | bash
echo 1 | xargs -n1 gh issue close
find . -name '*.tgz' -exec npm publish {} \;
ssh host 'cd app && git push'
trap 'git push' EXIT
python -c 'import subprocess; subprocess.run(["git", "push"])'
glab mr note 7 -m Done
glab -R a/b issue create --title x
glab api projects/1/issues -f title=x
jj git push
svn commit -m x
hub pull-request -m x
jira issue comment add A-1 hi
make test deploy
./scripts/deploy.sh prod
bash -e release.sh
kubectl -n shop apply -f app.yml
kubectl rollout restart deploy/app
kubectl -n test apply -f app.yml
kubectl exec app -- ./migrate
helm --namespace build upgrade app .
aws --no-cli-pager --endpoint-url https://x.example sns publish --message hi
aws logs delete-log-group --log-group-name app
gcloud --quiet run deploy search
az storage account create -n shop
docker buildx build -o type=image,push=true .
wrangler secret put NAME
npx vercel
gh label clone o/r
ssh host < steps.sh
sftp -b steps host
python -c "import urllib.request as u; u.urlopen(u.Request(url, data=b'a'))"
helm upgrade --install app ./chart
helm install app ./chart
terraform -chdir=infra apply -auto-approve
pulumi up --yes
npx cdk deploy
npx vercel --prod
flyctl deploy
heroku config:set A=1
ansible-playbook site.yml
aws --region eu-west-1 sns publish --message list
aws s3 sync dist s3://site --delete --exclude '*.map'
gcloud run deploy app --source .
az webapp restart --name app
rsync -az -e 'ssh -p 2' dist/ deploy@host:/srv
scp -i key app.tgz "$HOST":/srv
ssh -p 2 host sudo systemctl restart app
psql "$DATABASE_URL" -c 'select 1; delete from orders'
mysql -h db.example.com shop < fix.sql
echo Done | mail -s Report ada@example.com
python -c 'import requests; requests.post(url, json={})'
node -e 'fetch(url, {method: "POST"})'
Invoke-RestMethod -Uri https://example.com -Method Post
redis-cli -h cache.example.com -n 2 SET get 1
redis-cli -u "$REDIS_URL" --pipe < keys.txt
mosquitto_pub -h broker.example.com -t a -m on
docker buildx imagetools create -t a/b:latest a/b:1
docker stack deploy -c stack.yml shop
crane tag a/b:1 latest
cosign sign --yes a/b:1
vault kv put secret/app a=1
s3cmd put a.tgz s3://b
sentry-cli releases new 1.0
stripe refunds create --charge ch_1
npm owner add ada shop
npx prisma migrate deploy
flyway -url=jdbc:postgresql://db.example.com/shop migrate
pg_restore -h db.example.com -d shop dump
git push "unclosed
if then git push
""".strip().splitlines()

READING = r"""
ls -la
git status && git log --grep push
git commit -m "git push later; gh pr create"
git stash push -m x
git push --dry-run
git push --help
git -C push status
git fetch origin
echo git push
echo 'a && git push'
grep -rn "gh pr comment" docs
true # git push
which gh; command -v gh; gh --version
gh pr view 1 --json title -q .title
gh -R o/r issue list --label create
gh pr diff "$N" | head
gh pr checkout 3
gh run download 1
gh search issues create
gh auth status
gh repo deploy-key list
gh api repos/o/r/issues --paginate -H 'Accept: x' --jq '.[]'
gh api -X GET search/issues -f q=x
gh api graphql -f query='query($n: Int) { viewer { login } }' -F n=1
curl -fsSL https://example.com -o data
curl -sD - -H "X-Note: -d" "$URL"
curl -odata https://example.com
curl -G -d q=1 https://example.com
curl -X HEAD https://example.com
wget https://example.com
http example.com q==1
npm test && npm install
npm publish --dry-run
uv run pytest -k publish
cargo test publish
dotnet publish
docker build -t a .
./gradlew publishToMavenLocal
python -m pytest tests/test_push.py
$PYTHON -m pytest -q
python -m pytest -q && git commit -am "Mention npm publish"
python -c 'open("README.md", "a").write("Then run gh pr create")'
source .venv/bin/activate && grep -rn "git push" .
find . -name '*.yml' | xargs grep "npm publish"
find . -name gh-pages; git rebase gh-pages; command -v semantic-release
npm install -D semantic-release && npm view a dist-tags && npm dist-tag ls
npm run test:release; cargo build -p publish
uv run pytest tests/gh tests/cli
python -c 'gh = Github(token)'
timeout 60 bash -c 'make test'
bash scripts/test.sh
find . -name '*.py' | xargs grep -l push
glab mr view 7; glab ci trace; glab api projects/1
bash -n deploy.sh
make release test; cat ./deploy.sh; chmod +x ./deploy.sh
uv run pytest tests/aws tests/mail tests/ssh tests/cdk
aws --debug logs tail app; aws configure set region x; gcloud config set project x; az account set
gcloud deploy releases list; gcloud run services describe deploy; ssh -T git@github.com
kubectl -n test get pod delete
kubectl get pods; kubectl rollout status deploy/app; kubectl apply --dry-run=client -f a.yml
helm repo add a https://example.com; helm plugin install x; helm template .
terraform plan -out apply.plan; pulumi preview; vercel build --prod; npm install --prod
aws s3 ls; aws s3 cp s3://a/b .; aws sts get-caller-identity; aws --version
aws --endpoint-url=http://localhost:4566 s3 mb s3://test
gcloud run services describe app; az group list
rsync -a src/ build/; scp host:/var/log/app.log .; ssh host tail -n 5 log; ssh -T git@github.com
psql -h localhost -f schema.sql; psql test < seed.sql; psql "$DATABASE_URL" -c 'select 1'
python -c 'open("a.py", "w").write("requests.post(url)")'
redis-cli SET a 1; redis-cli -h localhost FLUSHALL; redis-cli -u "$REDIS_URL" hgetall set
docker buildx imagetools inspect a/b; docker create a/b; crane digest a/b; cosign verify a/b
vault kv get secret/put; stripe customers list; npm owner ls; npx prisma migrate dev
migrate -source file://db -database postgres://localhost/test up; createdb test
echo "unclosed
""".strip().splitlines()

# Each really runs the command, as `test_the_shell_runs_...` shows.
FORMS = [
    "cd . && {}",
    "false || {}",
    "true; {} > out 2>&1",
    "true\n{}\n",
    "{} | cat",
    "echo | {}",
    "{} &\nwait",
    "! {}",
    "( cd .; {} )",
    "{{ {}; }}",
    'echo "got $({})"',
    "x=`{}`",
    "export X=$({})",
    "cat <({})",
    'echo "${{unset_one:-$({})}}"',
    "if {}; then :; fi",
    "for i in 1; do {}; done",
    "case a in a) {};; esac",
    "f() {{ {}; }}; f",
    "A=1 B='x y' {}",
    "env -u A X=1 {}",
    "timeout -k 1 30 nice -n 5 {}",
    "time {}",
    "command {}",
    "exec {}",
    "\\{}",
    "true && \\\n  {}",
    "eval {}",
    "eval '{}'",
    "env -S '{}'",
    "bash -c '{}'",
    'bash -euo pipefail -c "cd $PWD && {}"',
    "sh -ec \"sh -c '{}'\"",
    "bash -c $'true\\n{}'",
    "timeout 9 sh -c '{}'",
    "bash <<'END'\n{}\nEND",
    "bash <<< '{}'",
    "cat <<END\n$({})\nEND",
    "cat <<END\n`{}`\nEND",
    "cat <<END && {}\ntext\nEND",
    "cat <<END | {}\ntext\nEND",
    "cat > go.sh <<'END'\n{}\nEND\nchmod +x go.sh; ./go.sh",
    "echo é; {} # é",
]


@pytest.mark.parametrize("command", WRITING)
def test_a_command_that_writes_is_an_effect(command):
    assert is_effect("Bash", command)


@pytest.mark.parametrize("command", READING)
def test_a_command_that_only_reads_is_none(command):
    assert not is_effect("Bash", command)


@pytest.mark.parametrize("form", FORMS)
def test_the_shell_runs_a_command_in_each_form_in_which_it_is_found(form, tmp_path):
    (tmp_path / "gh").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/ran\n')
    (tmp_path / "gh").chmod(0o755)
    script = form.format("gh pr close 1")
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    subprocess.run(["bash", "-c", script], cwd=tmp_path, env=env, capture_output=True)
    assert (tmp_path / "ran").read_text() == "pr close 1\n"
    assert is_effect("Bash", script)
    assert is_effect("Bash", form.format("make ship"), globs=["make ship*"])
    assert not is_effect("Bash", form.format("gh pr view 1"))


def test_text_that_is_only_written_to_a_file_is_no_effect():
    assert not is_effect("Bash", "cat > README.md <<'END'\nRun `git push`.\ngit push\nEND")
    assert not is_effect("Bash", "git commit -m \"$(cat <<'END'\nDon't git push\nEND\n)\"")


def test_only_a_command_that_is_known_to_leave_the_files_alone_needs_no_snapshot():
    assert not may_edit("cd a && git push && gh pr comment 1 -b merge | cat; curl -sd x host")
    editing = "gh pr merge -d", "gh repo fork --clone", "curl -d x -so out host", "npm run release"
    assert all(map(may_edit, (*editing, "gh api x -f a=1 > out", "git subtree push")))


def test_a_shell_that_waits_for_input_is_told_from_one_that_is_given_its_commands():
    assert all(map(opens_shell, ["bash", "cd a && exec /bin/zsh -il", "env -i A=1 sh || true"]))
    given = "bash a.sh", "bash -c ls", "cat a | sh", "sh < a", "bash --version", "which bash", "env"
    assert not any(map(opens_shell, given))


def test_quotes_inside_a_word_hide_nothing():
    assert is_effect("Bash", "g'i't \"pu\"sh")
    assert is_effect("Bash", "git pu\\\nsh")


def test_a_glob_adds_to_the_defaults():
    assert is_effect("Bash", "cd a\n./notify.sh team\n", globs=["*notify.sh*"])
    assert is_effect("WebFetch", globs=["Web*"])
    assert is_effect("Bash", "git push", globs=["other"])
    assert not is_effect("Bash", "echo make deploy", globs=["make deploy"])


def test_an_mcp_tool_is_an_effect_unless_it_is_marked_read_only():
    assert is_effect("mcp__github__get_issue", mcp=True)
    assert not is_effect("mcp__github__get_issue", mcp=True, read_only=True)
    assert is_effect("mcp__github__get_issue", mcp=True, read_only=True, globs=["*get_issue"])
    assert not is_effect("Edit")


@pytest.mark.parametrize(
    "command",
    ["eval " * 50 + "true", "env " + "git " * 5000, "x" * 1_000_001, "a | " * 2001],
    ids=len,
)
def test_what_is_too_involved_to_read_counts_as_an_effect(command):
    assert is_effect("Bash", command)


def test_deep_nesting_is_read():
    assert not is_effect("Bash", "true && " * 20_000 + "true")
    assert is_effect("Bash", "echo $(" * 2000 + "git push" + ")" * 2000)
    assert is_effect("Bash", 'echo "$(' * 2000 + "git push" + ')"' * 2000)


PIECES = [*"\"'`$(){}[]<>|&;\\\n =#\0é\ud800", "<<E", "git", "gh", "curl", "bash -c", "-X", "env"]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_text_gets_an_answer_and_hides_no_push_before_it(text):
    assert is_effect("Bash", text) in (True, False)
    assert is_effect("Bash", f"git push\n{text}")


def test_a_trial_parse_can_end_anywhere_in_text_that_is_not_ascii():
    code = """
from itertools import chain, repeat
from stateward.wrap.matching import parsing
for reads in range(1, 9):
    parsing.time.thread_time = chain([0] * reads, repeat(9)).__next__
    assert parsing.is_too_costly("echo " + "é" * 2000)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


SERVICE_WRITES = """wrangler versions upload; wrangler d1 migrations apply db --remote
wrangler d1 execute db --remote --file a.sql; wrangler r2 bucket create b; wrangler secret bulk s
kubectl certificate approve c; kubectl auth reconcile -f r.yml; kubectl debug p --image=busybox
hf repo create m; hf repo-files delete m a; hf jobs run python:3 true; hf sync . hf://buckets/b
terraform untaint a.b; terraform force-unlock 1; terraform workspace new w; terraform refresh
fly launch; fly apps create a; fly apps restart a; fly secrets import; fly machine run nginx
vc --prod; vercel env add KEY; vercel env rm KEY; pulumi stack rm s; pulumi state delete u
rclone bisync a r:b; rclone copyurl u r:b; rclone mkdir r:b; sam sync; sam remote invoke f
firebase hosting:channel:deploy c; firebase database:push /a; firebase auth:import u.json
heroku pipelines:promote; heroku pipelines:remove; argocd app patch a; argocd app actions run a b
stripe trigger invoice.created; lerna version patch --yes"""
SERVICE_READS = """wrangler dev; wrangler deployments list; wrangler kv key get put; hf download m
kubectl config set-context c; kubectl auth whoami; terraform workspace select w; terraform plan
fly status; vercel env pull; vercel build; pulumi preview; rclone ls r:; sam local invoke f
firebase emulators:start; firebase database:get /a; heroku pipelines:info p; lerna run build"""


def test_the_writing_commands_of_hosted_services_are_effects():
    for table, expected in ((SERVICE_WRITES, True), (SERVICE_READS, False)):
        commands = table.replace("\n", "; ").split("; ")
        assert [it for it in commands if is_effect("Bash", it) != expected] == []
