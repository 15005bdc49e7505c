/* Passes a spec's args to a C++ function as the types that it declares, or fails to compile with `farm_misfit`.
 *
 * It comes before the user's source, so it includes nothing, is C++11, and avoids names that a -D flag might define.
 * A callee is a struct with `farm_call`, which forwards to the entry, and `farm_only`, which gives its signature.
 */
#pragma once
#pragma GCC system_header

/* Never defined. The compiler's complaint spells out the launch, the arg's place and the parameter's type. */
template <int Launch_, int At_, class Found_> struct farm_misfit;

namespace kernelfarm {

enum { kWrongCount = -1, kNoOverload = -2 }; /* in the place of an arg's */
enum Kind_ { kPointer_, kInteger_, kFloat_, kAggregate_, kBits_ }; /* the last: a number with no standard type */
enum { kNatural, kNaturalArrays, kExact, kLoose, kAnything, kNothing }; /* how args are offered to overloads */

template <int> struct Tag_ {};
template <int Bytes_> struct Bits_ { char bytes_[Bytes_]; };
template <class Type_> Type_ &&any_();
template <bool, class Type_ = void> struct If_ {};
template <class Type_> struct If_<true, Type_> { typedef Type_ Is_; };
template <class Type_> struct Bare_ { typedef Type_ Is_; enum { kRefers = false }; };
template <class Type_> struct Bare_<const Type_> : Bare_<Type_> {};
template <class Type_> struct Bare_<volatile Type_> : Bare_<Type_> {};
template <class Type_> struct Bare_<const volatile Type_> : Bare_<Type_> {};
template <class Type_> struct Bare_<Type_ &> : Bare_<Type_> { enum { kRefers = true }; };
template <class Type_> struct Bare_<Type_ &&> : Bare_<Type_ &> {};
template <class Type_> using bare_ = typename Bare_<Type_>::Is_;

constexpr bool all_() { return true; }
template <class... Rest_> constexpr bool all_(bool first_, Rest_... rest_) { return first_ && all_(rest_...); }

/* 0 for void and for an incomplete type. */
template <class Type_> constexpr auto size_(int) -> decltype(sizeof(Type_[1])) { return sizeof(Type_); }
template <class Type_> constexpr __SIZE_TYPE__ size_(long) { return 0; }
template <class Type_> constexpr auto is_integer_(int) -> decltype((char *)0 + Type_(), true) { return true; }
template <class Type_> constexpr bool is_integer_(long) { return __is_enum(Type_); }
template <class Type_> constexpr auto is_real_(int) -> decltype(static_cast<double>(Type_()), Type_() < Type_(), true) {
    return true;
}
template <class Type_> constexpr bool is_real_(long) { return false; }

template <class Type_, bool = size_<Type_>(0) != 0, bool = __is_class(Type_) || __is_union(Type_)> struct Facts_ {
    static constexpr Kind_ kKind = is_integer_<Type_>(0) ? kInteger_ : is_real_<Type_>(0) ? kFloat_ : kAggregate_;
    static constexpr bool kIsPlain = true;
};
template <class Type_> struct Facts_<Type_, true, true> {
    static constexpr Kind_ kKind = kAggregate_;
    static constexpr bool kIsPlain = __is_trivially_copyable(Type_) ||
                                     (__has_trivial_destructor(Type_) && !__is_polymorphic(Type_));
};
template <class Type_, bool IsClass_> struct Facts_<Type_, false, IsClass_> {
    static constexpr Kind_ kKind = kAggregate_;
    static constexpr bool kIsPlain = true;
};
template <class Type_> struct Facts_<Type_ *, true, false> {
    static constexpr Kind_ kKind = kPointer_;
    static constexpr bool kIsPlain = true;
};
template <class Type_> constexpr Kind_ kind_() { return Facts_<bare_<Type_>>::kKind; }

/* What an array, or the memory behind a pointer, is made of. */
template <class Type_> struct Item_ { typedef Type_ Is_; };
template <class Type_> struct Item_<Type_[]> : Item_<bare_<Type_>> {};
template <class Type_, __SIZE_TYPE__ Count_> struct Item_<Type_[Count_]> : Item_<bare_<Type_>> {};
template <class Type_> struct Pointee_ : Item_<Type_> {};
template <class Type_> struct Pointee_<Type_ *> : Item_<bare_<Type_>> {};
template <class Param_> using pointee_ = typename Pointee_<bare_<Param_>>::Is_;

/* A value's bytes as another type, which need have no default constructor. */
template <class Type_> union Copy_ {
    Type_ held_;
    explicit Copy_(const void *from_) { __builtin_memcpy((void *)this, from_, sizeof(Type_)); }
    ~Copy_() {}
    Type_ &get_() { return held_; }
};
template <class Type_> struct Referent_ {
    void *address_;
    explicit Referent_(void *const *from_) : address_(*from_) {}
    Type_ &get_() { return *(Type_ *)address_; }
};

struct Anything_ { template <class Param_> operator Param_() const; };

/* Converts to the types that its arg fits, and so lets the compiler choose among overloads. */
template <class Arg_, int Form_> struct Offer_ {
    Arg_ arg_;
    template <class Param_, class = typename If_<Arg_::template suits_<Param_>(Form_)>::Is_> operator Param_() const {
        return typename Arg_::template As_<Param_>(&arg_.value_).get_();
    }
    template <class Param_, class = typename If_<Arg_::template holds_<Param_>()>::Is_> operator Param_ &() const {
        return typename Arg_::template As_<Param_ &>(&arg_.value_).get_();
    }
};

/* A scalar, or a struct by value. */
template <int At_, Kind_ Its_, class Type_> struct Value_ {
    static constexpr int kAt = At_;
    static constexpr bool kIsNumber = Its_ != kAggregate_;
    Type_ value_;
    template <class Param_> using As_ = Copy_<bare_<Param_>>;
    template <class Param_> static constexpr bool fits_() {
        return size_<bare_<Param_>>(0) == sizeof(Type_) && Facts_<bare_<Param_>>::kIsPlain &&
               (Its_ == kBits_ ? kind_<Param_>() != kPointer_ : kind_<Param_>() == Its_);
    }
    template <class Param_> static constexpr bool is_direct_() {
        return !Bare_<Param_>::kRefers && kind_<Param_>() == kind_<Type_>() && kind_<Type_>() != kAggregate_;
    }
    template <class Param_> static constexpr bool suits_(int) { return fits_<Param_>(); }
    template <class> static constexpr bool holds_() { return false; }
    template <int Form_> Offer_<Value_, Form_> in_(Tag_<Form_>, long) const { return {*this}; }
    template <bool Has_ = kIsNumber> typename If_<Has_, Type_>::Is_ in_(Tag_<kNatural>, int) const { return value_; }
    Anything_ in_(Tag_<kAnything>, int) const;
    Tag_<kNothing> in_(Tag_<kNothing>, int) const;
};

/* `Type_` is its element: void for a null pointer, and `Bits_` for a dtype with no standard type. */
template <int At_, Kind_ Its_, class Type_, __SIZE_TYPE__ Bytes_, bool IsScratch_> struct Array_ {
    static constexpr int kAt = At_;
    static constexpr bool kIsNumber = false;
    void *value_;
    template <class Param_, bool = kind_<Param_>() == kPointer_> struct Way_ { typedef Copy_<bare_<Param_>> Is_; };
    template <class Param_> struct Way_<Param_, false> { typedef Referent_<bare_<Param_>> Is_; };
    template <class Param_> using As_ = typename Way_<Param_>::Is_;
    template <class Param_> static constexpr bool has_its_items_() {
        return size_<pointee_<Param_>>(0) == size_<Type_>(0) && (Its_ == kBits_ || kind_<pointee_<Param_>>() == Its_);
    }
    /* Kernels do read arrays as bytes, words and vectors, but not floats as doubles. */
    template <class Param_> static constexpr bool fits_() {
        return (kind_<Param_>() == kPointer_ ||
                (Bare_<Param_>::kRefers && Bytes_ && size_<bare_<Param_>>(0) <= Bytes_ &&
                 Facts_<pointee_<Param_>>::kIsPlain)) &&
               (Its_ != kFloat_ || IsScratch_ || kind_<pointee_<Param_>>() != kFloat_ || has_its_items_<Param_>());
    }
    template <class> static constexpr bool is_direct_() { return true; }
    template <class Param_> static constexpr bool suits_(int form_) {
        return kind_<Param_>() == kPointer_ &&
               (!Bytes_ || has_its_items_<Param_>() ||
                (form_ == kLoose &&
                 (IsScratch_ || kind_<pointee_<Param_>>() == kAggregate_ || size_<pointee_<Param_>>(0) == 1)));
    }
    template <class Param_> static constexpr bool holds_() {
        return kind_<Param_>() != kPointer_ && size_<Param_>(0) == Bytes_ && has_its_items_<Param_>();
    }
    template <int Form_> Offer_<Array_, Form_> in_(Tag_<Form_>, long) const { return {*this}; }
    template <int Form_>
    typename If_<Form_ <= kNaturalArrays && Bytes_ != 0 && Its_ != kBits_, Type_ *>::Is_ in_(Tag_<Form_>, int) const {
        return (Type_ *)value_;
    }
};

template <class Callee_, class... Given_>
constexpr auto takes_(int) -> decltype(void(Callee_::farm_call(any_<Given_>()...)), true) { return true; }
template <class, class...> constexpr bool takes_(long) { return false; }
template <class Arg_, int Form_> using in_ = decltype(any_<Arg_>().in_(Tag_<Form_>(), 0));

template <class Result_, class... Params_> struct Signature_ {};
template <class Result_, class... Params_>
Signature_<Result_, Params_...> farm_signature(Tag_<0>, Result_ (*)(Params_...));
template <class Callee_> auto signature_(int) -> decltype(Callee_::farm_only(Tag_<0>()));
template <class> void signature_(long);

template <int At_, class... Params_> struct Nth_ { typedef void Is_; };
template <class First_, class... Rest_> struct Nth_<0, First_, Rest_...> { typedef First_ Is_; };
template <int At_, class First_, class... Rest_> struct Nth_<At_, First_, Rest_...> : Nth_<At_ - 1, Rest_...> {};

template <bool Fits_, int Launch_, int At_, class Found_> struct Require_ { enum { kMet = true }; };
template <int Launch_, int At_, class Found_> struct Require_<false, Launch_, At_, Found_> {
    enum { kMet = sizeof(farm_misfit<Launch_, At_, Found_>) == 0 };
};

/* The entry is a set of overloads, or a template whose arguments are yet to be deduced. */
template <int Launch_, class Callee_, class Found_, class... Args_> struct Call_ {
    template <int Form_> static constexpr bool takes_all_() { return takes_<Callee_, in_<Args_, Form_>...>(0); }
    template <int At_, int Form_> static constexpr bool takes_one_() {
        return takes_<Callee_, in_<Args_, Args_::kAt == At_ && Args_::kIsNumber ? Form_ : int(kNatural)>...>(0);
    }
    /* A template would deduce an offer's own type. */
    static constexpr bool kDeduces = !all_(!(Args_::kIsNumber && takes_one_<Args_::kAt, kNothing>())...);
    static constexpr bool kTakesOffers = takes_all_<kNaturalArrays>();
    /* C++ would convert a number to any other. A parameter that does not take just anything has its type deduced. */
    static constexpr bool kTakesNumbers =
        takes_all_<kNatural>() && all_((takes_one_<Args_::kAt, kExact>() || !takes_one_<Args_::kAt, kAnything>())...);
    static constexpr int kForm = kTakesNumbers && (kDeduces || !kTakesOffers) ? kNatural
                                 : kTakesOffers                               ? kNaturalArrays
                                 : takes_all_<kExact>()                       ? kExact
                                                                              : kLoose;
    static_assert(Require_<kForm != kLoose || takes_all_<kLoose>(), Launch_, kNoOverload, void>::kMet, "");
    static constexpr bool kIsDirect_ = false;
    static void with_(Args_... args_) { Callee_::farm_call(args_.in_(Tag_<kForm>(), 0)...); }
};

/* The entry is one function. Parameters at the end may have defaults. */
template <int Launch_, class Callee_, class Result_, class... Params_, class... Args_>
struct Call_<Launch_, Callee_, Signature_<Result_, Params_...>, Args_...> {
    template <class Arg_> using param_ = typename Nth_<Arg_::kAt, Params_..., int>::Is_;
    template <bool, class = void> struct Counted_ { enum { kIsRight = sizeof...(Args_) == sizeof...(Params_) }; };
    template <class Void_> struct Counted_<true, Void_> {
        enum { kIsRight = takes_<Callee_, typename Nth_<Args_::kAt, Params_..., Void_>::Is_...>(0) };
    };
    static_assert(Require_<Counted_<(sizeof...(Args_) < sizeof...(Params_))>::kIsRight, Launch_, kWrongCount,
                           Result_(Params_...)>::kMet, "");
    static_assert(all_(Require_<Args_::template fits_<param_<Args_>>(), Launch_, Args_::kAt,
                                param_<Args_>>::kMet...), "");
    /* Whether a C caller with the flat args could call the function itself. */
    static constexpr bool kIsDirect_ = sizeof...(Args_) == sizeof...(Params_) &&
                                      (!size_<Result_>(0) || kind_<Result_>() != kAggregate_) &&
                                      all_(Args_::template is_direct_<param_<Args_>>()...);
    static void with_(Args_... args_) {
        Callee_::farm_call(
            static_cast<param_<Args_> &&>(typename Args_::template As_<param_<Args_>>(&args_.value_).get_())...);
    }
};

template <int Launch_, class Callee_, class... Args_>
using farm_caller = Call_<Launch_, Callee_, decltype(signature_<Callee_>(0)), Args_...>;

} // namespace kernelfarm
