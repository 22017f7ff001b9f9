package fence

import (
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

type vectors struct {
	t      *testing.T
	tokens map[string]struct {
		JWT  string
		Body map[string]any
	}
	keys map[string]struct{ Seed, Public string }
}

func load(t *testing.T, level string) vectors {
	t.Helper()
	v := vectors{t: t}
	for name, into := range map[string]any{"tokens.json": &v.tokens, "test-keys.json": &v.keys} {
		data, err := os.ReadFile(filepath.Join("../../../schemas", level, "vectors", name))
		must(t, err)
		must(t, json.Unmarshal(data, into))
	}
	return v
}

func (v vectors) key(name string) ed25519.PrivateKey {
	seed, err := hex.DecodeString(v.keys[name].Seed)
	must(v.t, err)
	return ed25519.NewKeyFromSeed(seed)
}

// fence has the vectors' nonce, challenge and time.
func (v vectors) fence() *Fence {
	root, err := ParseKey(v.keys["root"].Public)
	must(v.t, err)
	f := New(Config{
		Key: v.key("runtime"), Roots: []ed25519.PublicKey{root},
		Cell: "default", Workspace: "default", Sandbox: "box", Generation: "1",
	})
	f.now = func() time.Time { return time.Unix(1_800_000_000, 0) }
	f.challenges = []string{"challenge"}
	for n := range f.nonce {
		f.nonce[n] = byte(n)
	}
	return f
}

// changed signs a vector again, with some of its claims replaced.
func (v vectors) changed(k kind, signer string, changes map[string]any) string {
	head, err := headerOf(k, v.tokens[k.name].JWT)
	must(v.t, err)
	body := maps.Clone(v.tokens[k.name].Body)
	maps.Copy(body, changes)
	token, err := sign(v.key(signer), head, body)
	must(v.t, err)
	return token
}

func (v vectors) accept(f *Fence, grant string) error {
	digest := sha256.Sum256([]byte(grant))
	changes := map[string]any{"challenge": f.Challenge(), "grant_digest": binary(digest[:])}
	_, err := f.Accept(grant, v.changed(proofKind, "replica", changes))
	return err
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func refused(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, want a refusal with %q", err, words)
	}
}

func TestGoldenVectors(t *testing.T) {
	for _, level := range []string{"v1", "v2"} {
		v := load(t, level)
		f := v.fence()
		receipt, err := f.Accept(v.tokens["grant"].JWT, v.tokens["proof"].JWT)
		must(t, err)
		if receipt != v.tokens["receipt"].JWT {
			t.Errorf("%s: the receipt is %s, want %s", level, receipt, v.tokens["receipt"].JWT)
		}
		refused(t, f.Check(1), "frozen")
		must(t, f.Activate(v.tokens["activation"].JWT))
		must(t, f.Check(1))
		_, err = f.Accept(v.tokens["grant"].JWT, v.tokens["proof"].JWT)
		refused(t, err, "no open challenge")
	}
}

func TestHigherEpochShutsOutLower(t *testing.T) {
	v := load(t, "v2")
	f := v.fence()
	must(t, v.accept(f, v.tokens["grant"].JWT))
	must(t, f.Activate(v.tokens["activation"].JWT))
	must(t, v.accept(f, v.changed(grantKind, "cell", map[string]any{"epoch": 2})))
	refused(t, f.Check(1), "shut out")
	refused(t, f.Check(2), "frozen")
	refused(t, v.accept(f, v.tokens["grant"].JWT), "shut out")
	refused(t, f.Activate(v.tokens["activation"].JWT), "holds no grant")
	refused(t, v.accept(f, v.changed(grantKind, "cell", map[string]any{"epoch": 2, "policy_revision": 0})), "older revision")
}

func TestSuspendNeedsNewEpochAndNonce(t *testing.T) {
	v := load(t, "v2")
	f := v.fence()
	must(t, v.accept(f, v.tokens["grant"].JWT))
	f.Suspend(0)
	refused(t, v.accept(f, v.tokens["grant"].JWT), "shut out")
	must(t, v.accept(f, v.changed(grantKind, "cell", map[string]any{"epoch": 2})))
	refused(t, f.Activate(v.changed(activationKind, "cell", map[string]any{"epoch": 2})), "predates")
}

func TestNoReceiptUnlessEpochIsSaved(t *testing.T) {
	v := load(t, "v2")
	f := v.fence()
	f.config.SaveEpoch = func(uint64) error { return errors.New("the disk is full") }
	refused(t, v.accept(f, v.tokens["grant"].JWT), "the disk is full")
	refused(t, f.Activate(v.tokens["activation"].JWT), "holds no grant")
}

func TestBadGrants(t *testing.T) {
	v := load(t, "v2")
	for words, grant := range map[string]string{
		"not a JWT":           "",
		"not a grant":         v.tokens["activation"].JWT,
		"grant is not signed": v.changed(grantKind, "replica", nil),
		"another cell":        v.changed(grantKind, "cell", map[string]any{"cell": "other"}),
		"another workspace":   v.changed(grantKind, "cell", map[string]any{"generation": "2"}),
		"malformed":           v.changed(grantKind, "cell", map[string]any{"aud": "coordinator:api"}),
		"expired":             v.changed(grantKind, "cell", map[string]any{"exp": 1}),
		"proof is not signed": v.changed(grantKind, "cell", map[string]any{"replica_key": "AAAA"}),
	} {
		refused(t, v.accept(v.fence(), grant), words)
	}
	f := v.fence()
	f.config.Roots = []ed25519.PublicKey{v.key("operator").Public().(ed25519.PublicKey)}
	refused(t, v.accept(f, v.tokens["grant"].JWT), "no trusted root")
	f = v.fence()
	f.floor = 1
	refused(t, v.accept(f, v.tokens["grant"].JWT), "not for a current cell key")
}
