// The part of Apple's Foundation that the Metal host uses. Names and types are Apple's.
#pragma once

#include <stdint.h>

#define nil nullptr
#define YES __objc_yes
#define NO __objc_no

typedef bool BOOL;  // as on arm64
typedef long NSInteger;
typedef unsigned long NSUInteger;
typedef double CFTimeInterval;

@protocol NSObject
- (BOOL)respondsToSelector:(SEL)selector;
@end

__attribute__((objc_root_class))
@interface NSObject<NSObject> {
  Class isa;
}
+ (instancetype)alloc;
+ (instancetype)new;
- (instancetype)init;
- (void)dealloc;
@end

@interface NSString : NSObject
+ (instancetype)stringWithUTF8String:(const char*)text;
@property(readonly) const char* UTF8String __attribute__((objc_returns_inner_pointer));
@end

@interface NSError : NSObject
@property(readonly) NSInteger code;
@property(readonly) NSString* localizedDescription;
@end
